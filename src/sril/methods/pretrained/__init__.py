"""Methods that adapt a pretrained ViT, and train on no old images."""
