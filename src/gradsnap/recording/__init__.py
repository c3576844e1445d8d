"""Recording a golden and measuring its noise."""
