"""How to talk to each kind of server."""
