//! What kind of thing a checkpoint is, in words.

use ckpt::{Adapter, Diffusion, ModelKind, Summary, Token, Tokenizer};

use super::units::{brief, counted, listed};

const MAX_TARGETS: usize = 12;

pub fn kind(kind: ModelKind) -> &'static str {
    match kind {
        ModelKind::Model => "model",
        ModelKind::Adapter => "adapter",
        ModelKind::Diffusion => "diffusion model",
        ModelKind::Vae => "VAE",
        ModelKind::Optimizer => "optimizer state",
        ModelKind::Tokenizer => "tokenizer",
        _ => "other",
    }
}

/// A label and a few lines for each thing that it is. Some may be empty.
pub fn facts(summary: &Summary) -> Vec<(&'static str, Vec<String>)> {
    let mut facts = Vec::new();
    let diffusion = summary.diffusion.as_ref();
    if let Some(adapter) = &summary.adapter {
        facts.extend(of_adapter(adapter, diffusion));
    }
    if summary.kind != ModelKind::Adapter
        && let Some(diffusion) = diffusion
    {
        let parts =
            (summary.kind != ModelKind::Vae).then(|| format!(" ({})", diffusion.parts.join(", ")));
        let latents =
            diffusion.latent_channels.map(|channels| format!("{channels} latent channels"));
        let name = diffusion.name.clone() + &parts.unwrap_or_default();
        facts.push(("diffusion", vec![listed([Some(name), latents])]));
    }
    if let Some(optimizer) = &summary.optimizer {
        let tensors = counted(optimizer.tensor_count, "tensor");
        let line = format!(
            "{}: {} for {tensors}, and no weights",
            optimizer.name,
            optimizer.fields.join(", ")
        );
        facts.push(("optimizer", vec![line]));
    }
    facts
}

fn of_adapter(
    adapter: &Adapter,
    diffusion: Option<&Diffusion>,
) -> [(&'static str, Vec<String>); 5] {
    let rank = adapter.rank.map(|rank| match &adapter.ranks[..] {
        [lowest, .., highest] => format!("rank {rank} (from {lowest} to {highest})"),
        _ => format!("rank {rank}"),
    });
    let method = diffusion
        .map_or(adapter.method.clone(), |it| format!("{} for {}", adapter.method, it.name));
    let alpha = adapter.alpha.map(|alpha| format!("alpha {}", brief(alpha)));
    let base = adapter.includes_base.then(|| "with the weights that it adapts".to_owned());
    let more = (adapter.targets.len() > MAX_TARGETS).then_some("…");
    let targets =
        listed(adapter.targets.iter().take(MAX_TARGETS).map(|it| Some(&**it)).chain([more]));
    let targets = (!targets.is_empty())
        .then(|| format!("{targets} ({})", counted(adapter.module_count, "module")));
    [
        ("adapter", vec![listed([Some(method), rank, alpha, base])]),
        ("targets", Vec::from_iter(targets)),
        ("base", Vec::from_iter(adapter.base.clone())),
        ("trigger words", vec![adapter.trigger_words.join(", ")]),
        ("tags", vec![adapter.tags.join(", ")]),
    ]
}

pub fn tokenizer(tokenizer: &Tokenizer) -> Vec<String> {
    let token = |role: &str, token: &Option<Token>| {
        let Token { id, text, .. } = token.as_ref()?;
        Some(format!("{role} {} ({id})", text.as_deref().unwrap_or("is no token")))
    };
    let template = match (&tokenizer.template, tokenizer.template_format) {
        (None, _) => "no chat template".to_owned(),
        (Some(text), format) => {
            let format = format.map(|format| format!(", like {format}")).unwrap_or_default();
            format!("a chat template of {}{format}", counted(text.chars().count(), "character"))
        }
    };
    vec![
        listed([
            tokenizer.kind.clone(),
            Some(counted(tokenizer.token_count, "token")),
            tokenizer.pre_tokenizer.as_ref().map(|name| format!("pre-tokenizer {name}")),
        ]),
        listed([
            token("BOS", &tokenizer.bos),
            token("EOS", &tokenizer.eos),
            token("EOT", &tokenizer.eot),
        ]),
        template,
    ]
}
