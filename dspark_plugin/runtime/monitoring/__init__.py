"""What a server says of itself: metrics and alarms. Private."""
