//! The HTTP APIs and the chat page.
