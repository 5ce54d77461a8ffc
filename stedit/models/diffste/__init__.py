"""DiffSTE: Stable Diffusion's inpainting UNet, conditioned on an instruction and characters."""
