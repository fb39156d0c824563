//! The merges of a BPE tokenizer.

use foldhash::HashMap;

use crate::model::Value;

/// Merging takes quadratic time, and real tokens are shorter than this.
const MAX_MERGED_BYTES: usize = 1024;

/// The first to be applied comes first.
pub fn of(whole: &Value) -> impl Iterator<Item = [&str; 2]> {
    let listed = whole.at("model.merges").and_then(Value::as_list).unwrap_or_default();
    listed.iter().filter_map(|merge| match merge.as_str() {
        Some(both) => both.split_once(' ').map(Into::into),
        None => Some([merge.nth_child(0)?.as_str()?, merge.nth_child(1)?.as_str()?]),
    })
}

/// Those of `tokens` that the merges do not make from their letters. Only for them does it matter
/// whether a word that is a token is taken whole.
pub fn unreachable<'a>(whole: &Value, tokens: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let ranks: HashMap<[&str; 2], usize> = of(whole).zip(0..).collect();
    let is_reached = |token: &str| {
        let starts = token.char_indices().map(|(start, _)| start);
        let mut edges = Vec::from_iter(starts.chain([token.len()]));
        loop {
            let rank = |(at, edges): (usize, &[usize])| {
                let pair = [&token[edges[0]..edges[1]], &token[edges[1]..edges[2]]];
                Some((*ranks.get(&pair)?, at))
            };
            let Some((_, at)) = edges.windows(3).enumerate().filter_map(rank).min() else {
                return edges.len() <= 2;
            };
            edges.remove(at + 1);
        }
    };
    tokens.filter(|token| token.len() > MAX_MERGED_BYTES || !is_reached(token)).collect()
}
