"""The simulation behind `dspark plan`. Private."""
