"""The `gossipjob` command. It only starts and watches workers, so it imports no torch."""
