"""The job's rules. They use no socket, thread or clock, so one process can simulate a whole job."""
