"""What any stage needs of its machine: processes, memory, signals, the hub and output folders."""
