"""What runs on a server's host: the supervisor, its processes, and the record of who uses them."""
