use std::path::PathBuf;

use ckpt::{Checkpoint, Conversion, Engine};
use clap::{Args, ValueHint};

use crate::args::{Decoding, Exporting, Input};
use crate::cluster::Host;
use crate::console::Console;
use crate::progress;
use crate::render::written::{self, Detail};

/// Export to another format, dtype, library or quantization
///
/// It writes safetensors, PyTorch, GGUF, .npz or DCP. A folder gets Hugging Face's file names and
/// index, and the source's config and tokenizer files. Tensors are filtered by their names in the
/// source, then renamed, then cast. The output appears only when it is complete, so Ctrl-C leaves
/// nothing behind.
#[derive(Args)]
#[command(mut_arg("path", |path| path.value_name("SRC").index(1)), after_help = "\
Examples:
  ckpt convert pytorch_model.bin model.safetensors
  ckpt convert run/ model/ --dtype bf16 --max-shard-size 2GB
  ckpt convert last.ckpt ema.safetensors --root ema --strip-prefix module
  ckpt convert model/ trunk.safetensors --exclude lm_head --rename 'layers\\.(\\d+)=>h.$1'
  ckpt convert model.gguf parts/model.gguf --max-shard-size 40GB
  ckpt convert gptq/ plain/ --dequantize --dtype bf16 --merge-lora adapter/
  ckpt convert state_dict.pt model/ --as hf --config base/
  ckpt convert vision-language/ text/ --root language_model
  ckpt convert run/ model.gguf --merge-lora adapter/ --quantize Q4_K_M
  ckpt convert model/ shallow/ --layers 0..19,31
  ckpt convert run/ adapter/ --as adapter
  ckpt convert reward/ out/ --dedup --dry-run")]
pub struct Convert {
    #[command(flatten)]
    input: Input,

    #[command(flatten)]
    decoding: Decoding,

    /// A .safetensors, .bin, .pt, .pth, .gguf or .npz file, or a folder
    #[arg(index = 2, value_name = "DST", value_hint = ValueHint::AnyPath)]
    destination: PathBuf,

    #[command(flatten)]
    exporting: Exporting,

    /// Export the intact tensors of a truncated or corrupt checkpoint, and list those that are lost
    #[arg(long)]
    salvage: bool,
}

impl Convert {
    pub fn run(self, console: &mut Console, host: &Host) -> anyhow::Result<()> {
        let checkpoint = self.open()?;
        let delivery = &self.exporting.delivery;
        let engine = delivery.engine(self.input.engine(), host)?;
        let conversion =
            progress::with_bar(engine, console, |engine| self.export(&checkpoint, engine))?;
        let detail = Detail::tensors_if(delivery.writing.dry_run);
        Ok(written::print(console, &conversion, delivery.writing.verb(), detail)?)
    }

    pub fn call(&self, engine: &Engine) -> ckpt::Result<Conversion> {
        self.export(&self.open()?, engine)
    }

    fn open(&self) -> ckpt::Result<Checkpoint> {
        let mut opening = self.input.options();
        opening.salvage = self.salvage;
        opening.open(&self.input.path)
    }

    fn export(&self, checkpoint: &Checkpoint, engine: &Engine) -> ckpt::Result<Conversion> {
        let mut options = self.exporting.options();
        options.scope = self.decoding.scope(&self.input);
        options.salvage = self.salvage;
        checkpoint.convert(&self.destination, &options, engine)
    }
}
