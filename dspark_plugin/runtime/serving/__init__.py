"""What every adapter needs around the controller: its start, its files, and its link to the device. Private."""
