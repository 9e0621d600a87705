"""Find out, without running a command, which of its words a shell or program will interpret."""
