"""What runs inside a rank, whoever trains there. It needs torch, and never transformers."""
