"""A job's system calls, from trace points in gVisor's kernel, which no job can switch off."""
