"""Try candidates on one provider, and choose the winner."""
