"""What is computed: models, data, and how a batch is split and packed."""
