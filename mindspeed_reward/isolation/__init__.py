"""Work that may hang, crash or misbehave, kept away from the caller: threads, a process pool and sandboxes."""
