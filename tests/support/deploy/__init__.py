"""What the tests of the chart and the images share."""
