//! The pieces in a `tokenizer.model`: a protocol buffer, by SentencePiece's `sentencepiece_model.proto`.

use prost::Message;

use super::vocabulary::VocabularyToken;
use crate::error::{Error, Result};

const BPE: i32 = 2;

pub struct PieceModel {
    pub tokens: Vec<VocabularyToken>,
    pub adds_a_space: bool,
    /// Whether it changes letters, or drops spaces, before it cuts a text.
    pub normalizes: bool,
}

#[derive(Message)]
struct ModelProto {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(uint64, optional, tag = "3", default = "1")]
    kind: Option<u64>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
}

/// The texts of the pieces of a model of any kind, in the order of their ids.
pub fn pieces(bytes: &[u8]) -> Result<Vec<String>> {
    Ok(decode(bytes)?.pieces.into_iter().map(|piece| piece.text).collect())
}

/// How many those are, if `bytes` are a model.
pub fn count_pieces(bytes: &[u8]) -> Option<u64> {
    Some(decode(bytes).ok()?.pieces.len() as u64)
}

fn decode(bytes: &[u8]) -> Result<ModelProto> {
    ModelProto::decode(bytes).ok().filter(|proto| !proto.pieces.is_empty()).ok_or_else(|| {
        Error::invalid("its tokenizer.model is not SentencePiece's")
            .with_help("put the model's tokenizer.json beside it")
    })
}

impl PieceModel {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let proto = decode(bytes)?;
        if proto.trainer.as_ref().map(Trainer::model_type) != Some(BPE) {
            return Err(Error::unsupported(
                "its tokenizer.model is no BPE, and llama.cpp would cut texts otherwise",
            ));
        }
        let token = |piece: Piece| VocabularyToken {
            kind: piece.kind(),
            score: piece.score,
            text: piece.text,
        };
        let normalizer = proto.normalizer.unwrap_or_default();
        Ok(Self {
            adds_a_space: normalizer.add_dummy_prefix(),
            normalizes: normalizer.remove_extra_whitespaces()
                || !normalizer.precompiled_charsmap.is_empty(),
            tokens: proto.pieces.into_iter().map(token).collect(),
        })
    }
}
