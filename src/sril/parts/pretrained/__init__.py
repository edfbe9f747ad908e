"""Parts of the methods that adapt a pretrained ViT."""
