"""tsolve's side of the protocol in `tsolve.backend`: from batches of tasks to one system at a time, and back."""
