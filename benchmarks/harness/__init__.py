"""What every suite needs: inputs, timing, the processes of a run, and its records."""
