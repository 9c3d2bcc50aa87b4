"""What is known of a tensor program's values: samples, ranges, sensitivity, rows and depths."""
