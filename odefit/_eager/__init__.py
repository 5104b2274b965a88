"""The torch engine: any field on any device, with step control on the host."""
