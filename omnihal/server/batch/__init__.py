"""`omnihal batch`: a file of requests goes through the server's routes, with no socket."""
