"""The daemon, and how it presents itself to systemd and to the other commands."""
