"""The workers' processes, which carry out the plans on the device."""
