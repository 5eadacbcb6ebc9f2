"""Running transforms and read-ahead on threads and processes. For pure functions, none of it changes what comes out."""
