//! The keys of a GGUF's tokenizer that several modules read or write.

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRE: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const TOKEN_KINDS: &str = "tokenizer.ggml.token_type";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const EOS: &str = "tokenizer.ggml.eos_token_id";
pub const TEMPLATE: &str = "tokenizer.chat_template";
