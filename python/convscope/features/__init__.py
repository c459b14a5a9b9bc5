"""One module for each thing that convscope does."""
