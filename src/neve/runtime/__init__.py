"""What every operator shares on its way from torch to a kernel."""
