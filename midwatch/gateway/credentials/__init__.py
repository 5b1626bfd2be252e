"""Real credentials go onto requests here, and come off replies, so that no job holds one."""
