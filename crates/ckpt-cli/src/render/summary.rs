//! A summary in words.

use std::io::{self, Write};

use ckpt::{Architecture, Spread, Summary, Totals, Training};

use super::table::{self, Column};
use super::units::{brief, counted, grouped, listed, rounded, size};
use super::{identity, memory, style};
use crate::console::Console;

pub fn print(console: &mut Console, path: &str, summary: &Summary) -> io::Result<()> {
    let title = console.paint(style::STRONG, path);
    writeln!(console.out(), "{title}")?;
    let mut rows = Vec::new();
    for (label, lines) in facts(summary) {
        let lines = lines.into_iter().enumerate();
        rows.extend(
            lines.map(|(at, line)| [format!("  {}", if at == 0 { label } else { "" }), line]),
        );
    }
    table::print(console, [Column::Left(style::FAINT), Column::Left(style::PLAIN)], &rows)?;
    print_dtypes(console, summary)?;
    summary.memory.as_ref().map_or(Ok(()), |it| memory::print(console, it))
}

fn print_dtypes(console: &mut Console, summary: &Summary) -> io::Result<()> {
    let total = summary.dtypes.iter().map(|group| group.bytes as f64).sum::<f64>();
    if total == 0.0 {
        return Ok(());
    }
    let row = |group: &Totals| {
        let share = format!("{:.1}%", 100.0 * group.bytes as f64 / total);
        [
            format!("  {}", group.name),
            grouped(group.tensor_count as u64),
            grouped(group.parameters),
            size(group.bytes),
            share,
        ]
    };
    let elements = if summary.optimizer.is_some() { "values" } else { "parameters" };
    let head = ["  dtype", "tensors", elements, "bytes", "share"].map(str::to_owned);
    let rows: Vec<_> = [head].into_iter().chain(summary.dtypes.iter().map(row)).collect();
    let number = Column::Right(style::PLAIN);
    writeln!(console.out())?;
    table::print(console, [Column::Left(style::TENSOR), number, number, number, number], &rows)
}

/// What is known of a checkpoint: a label and a few lines for each subject.
pub fn facts(summary: &Summary) -> Vec<(&'static str, Vec<String>)> {
    let saves = &summary.distribution.tags;
    let mirrors = summary.mirrors.iter().map(|mirror| {
        format!(
            "{} have the same {}, by name and shape",
            mirror.prefixes.join(" and "),
            counted(mirror.tensor_count, "tensor")
        )
    });
    let is_state = summary.optimizer.is_some();
    let mut facts = identity::facts(summary);
    facts.extend([
        ("format", vec![summary.format.to_string() + &aside(summary.format_detail.clone())]),
        ("layout", vec![summary.layout_detail.clone()]),
        ("read at", Vec::from_iter(summary.pinned_url.clone())),
        (
            "saves",
            vec![listed(saves.iter().map(|tag| {
                Some(
                    tag.clone()
                        + &aside(
                            (Some(tag) == summary.distribution.tag.as_ref()).then_some("opened"),
                        ),
                )
            }))],
        ),
        ("on disk", vec![on_disk(summary)]),
        ("spread", summary.spread.as_ref().map(spread).unwrap_or_default()),
        ("architecture", architecture(&summary.architecture)),
        (if is_state { "values" } else { "parameters" }, parameters(summary)),
        ("size", vec![model_size(summary)]),
        ("quantization", summary.quantization.clone().into_iter().collect()),
        ("tokenizer", summary.tokenizer.as_ref().map(identity::tokenizer).unwrap_or_default()),
        ("training", training(&summary.training)),
        ("wrappers", vec![summary.wrapper_prefixes.join("  ")]),
        ("mirrors", mirrors.collect()),
    ]);
    facts.extend(summary.graph.iter().flat_map(super::graph::facts));
    facts.retain_mut(|(_, lines)| {
        lines.retain(|line| !line.is_empty());
        !lines.is_empty()
    });
    facts
}

fn aside(text: Option<impl std::fmt::Display>) -> String {
    text.map(|text| format!(" ({text})")).unwrap_or_default()
}

fn on_disk(summary: &Summary) -> String {
    if summary.file_bytes == 0 {
        return format!(
            "nothing; the index names {}",
            counted(summary.stored_tensor_count, "tensor")
        );
    }
    let files = format!("{} in {}", size(summary.file_bytes), counted(summary.file_count, "file"));
    if summary.stored_tensor_count == summary.tensor_count {
        return files;
    }
    let bytes = summary
        .stored_bytes
        .map(|bytes| format!(" of {} bytes", grouped(bytes)))
        .unwrap_or_default();
    format!("{files}, holding {}{bytes}", counted(summary.stored_tensor_count, "tensor"))
}

fn spread(Spread { tensor_count, widest, pieces, .. }: &Spread) -> Vec<String> {
    let sizes = pieces
        .iter()
        .take(4)
        .map(|piece| size(piece.bytes))
        .chain((pieces.len() > 4).then(|| "…".to_owned()));
    vec![
        format!(
            "{} in more than one file (`ckpt ls --files` shows where)",
            counted(*tensor_count, "tensor")
        ),
        format!("{widest} is in {}: {}", pieces.len(), sizes.collect::<Vec<_>>().join(" + ")),
    ]
}

fn architecture(model: &Architecture) -> Vec<String> {
    let labelled = |label: &str, number: Option<u64>| {
        number.map(|number| format!("{label} {}", grouped(number)))
    };
    let layers = match &model.stacks[..] {
        [first, rest @ ..] if rest.iter().any(|other| other.layers != first.layers) => Some(
            model
                .stacks
                .iter()
                .map(|stack| format!("{} {}", stack.layers, stack.name))
                .collect::<Vec<_>>()
                .join(" + "),
        ),
        _ => model.layers.map(|layers| counted(layers as usize, "layer")),
    };
    let kv_heads = model
        .kv_heads
        .filter(|&heads| Some(heads) != model.heads)
        .map(|heads| format!("{heads} KV"));
    let heads = model.heads.map(|heads| counted(heads as usize, "head") + &aside(kv_heads));
    let experts = model.experts.map(|all| {
        format!("{all} experts") + &aside(model.experts_used.map(|used| format!("{used} used")))
    });
    let name = listed([model.family.as_ref(), model.name.as_ref()]);
    let inferred = model.inferred.then_some("inferred from the tensors");
    vec![
        if name.is_empty() {
            inferred.unwrap_or_default().to_owned()
        } else {
            name + &aside(inferred)
        },
        listed([
            layers,
            labelled("width", model.width),
            heads,
            labelled("feed-forward", model.feed_forward),
        ]),
        listed([
            experts,
            labelled("context", model.context),
            labelled("vocabulary", model.vocabulary),
        ]),
    ]
}

fn parameters(summary: &Summary) -> Vec<String> {
    let tied =
        (summary.tied_count > 0).then(|| format!("{} tied, counted once", summary.tied_count));
    let tensors = counted(summary.tensor_count, "tensor") + &aside(tied);
    let Some(parameters) = summary.parameters else {
        return vec![format!("unknown, in {tensors}")];
    };
    let exact = |number: u64| grouped(number) + &aside(rounded(number));
    let mut lines = vec![format!("{} in {tensors}", exact(parameters))];
    lines.extend(
        summary.active_parameters.map(|active| format!("{} active for a token", exact(active))),
    );
    let role = |group: &Totals| {
        Some(format!(
            "{}: {} in {}",
            group.name,
            grouped(group.parameters),
            grouped(group.tensor_count as u64)
        ))
    };
    lines.extend(
        (summary.roles.len() > 1)
            .then(|| summary.roles.iter().filter_map(role).collect::<Vec<_>>().join("; ")),
    );
    lines
}

fn model_size(summary: &Summary) -> String {
    match (summary.bytes, summary.bits_per_weight) {
        (Some(bytes), Some(bits)) => {
            let unit = if summary.optimizer.is_some() { "value" } else { "weight" };
            format!("{} ({} bytes), {bits:.2} bits per {unit}", size(bytes), grouped(bytes))
        }
        (Some(_), None) => String::new(),
        (None, _) => "unknown".to_owned(),
    }
}

fn training(state: &Training) -> Vec<String> {
    let counter =
        |label: &str, number: Option<u64>| number.map(|number| format!("{label} {number}"));
    let setting = |label: &str, number: Option<f64>| {
        number.map(|number| format!("{label} {}", brief(number)))
    };
    let skipped =
        state.skipped_steps.filter(|&steps| steps > 0).map(|steps| format!("{steps} skipped"));
    let betas = state
        .betas
        .as_ref()
        .map(|betas| format!("betas ({})", listed(betas.iter().map(|&beta| Some(brief(beta))))));
    vec![
        listed([
            counter("step", state.step).map(|step| step + &aside(skipped)),
            counter("optimizer step", state.optimizer_step),
            setting("epoch", state.epoch),
            state.samples.map(|samples| format!("{} samples", grouped(samples))),
        ]),
        listed([
            setting("learning rate", state.learning_rate),
            betas,
            setting("eps", state.eps),
            setting("weight decay", state.weight_decay),
        ]),
        listed([
            state.loss_scale.map(|scale| format!("loss scale {scale}")),
            state.saved_by.as_ref().map(|by| format!("saved by {by}")),
        ]),
    ]
}
