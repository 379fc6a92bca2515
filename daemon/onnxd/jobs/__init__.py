"""One job from its intake to its end, and recovery after a fault."""
