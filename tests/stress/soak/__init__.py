"""Mixed traffic against the real server, for minutes on end."""
