"""DeepSeek-V4's ops."""
