"""The OpenAI API: one path from a request body to its reply, shared by HTTP and batch jobs, and the server."""
