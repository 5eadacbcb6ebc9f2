"""Arrow IPC files and streams, in order and by position, and what pyarrow's errors mean. It imports pyarrow."""
