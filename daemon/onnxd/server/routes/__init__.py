"""A module for each kind of request, in its maker's protocol."""
