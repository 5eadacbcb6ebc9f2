"""Running transforms and read-ahead on threads and processes. Nothing here can change what comes out."""
