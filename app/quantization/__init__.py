"""Weight formats: how many bits a weight takes, and how weights are quantised."""
