//! A model's tokenizer and chat template.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};
use tokenizers::{DecodeStreamError, Tokenizer};

use crate::files;

/// Turns text into tokens, and back.
pub struct Text {
    tokenizer: Tokenizer,
    /// `tokenizer_config.json`, or null.
    config: Value,
    folder: PathBuf,
}

impl Text {
    /// Reads `tokenizer.json`, and `tokenizer_config.json` if the folder has one.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let invalid = |cause| anyhow!("{} is not valid: {cause}", path.display());
        let mut tokenizer: Tokenizer = files::text(&path)?.parse().map_err(invalid)?;
        // A file that was saved during training still has these, which would change the prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        let path = folder.join("tokenizer_config.json");
        let config = if path.exists() { files::json(&path)? } else { Value::Null };
        Ok(Self { tokenizer, config, folder: folder.into() })
    }

    /// The tokens of a text to continue.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let (mut tokens, config) = (self.tokens(text, true)?, &self.config);
        // transformers follows this flag even where `tokenizer.json` adds no token.
        let first = special_token(config, "bos_token").filter(|_| config["add_bos_token"] == true);
        let first = first.and_then(|token| self.tokenizer.token_to_id(token));
        tokens.splice(..0, first.filter(|first| tokens.first() != Some(first)));
        Ok(tokens)
    }

    /// The tokens of a chat in which the user has said `message`, and the model is to reply.
    pub fn encode_chat(&self, message: &str) -> Result<Vec<u32>> {
        // The template writes the special tokens itself.
        self.tokens(&self.chat(message)?, false)
    }

    /// Gives the text that each next token adds to `prompt`. A token that ends in the middle of a
    /// character adds it later.
    pub fn decoder(&self, prompt: &[u32]) -> Result<impl FnMut(u32) -> Result<String> + use<'_>> {
        let mut stream = self.tokenizer.decode_stream(true);
        let mut step = move |token| match stream.step(token) {
            Ok(text) => Ok(text.unwrap_or_default()),
            // A byte that starts no character spoils the bytes before it, which are already out.
            Err(cause) => match cause.downcast_ref() {
                Some(DecodeStreamError::InvalidPrefix { actual_string, .. }) => {
                    stream = self.tokenizer.decode_stream(true);
                    stream.step(token).map_err(|cause| anyhow!(cause))?;
                    let rest = actual_string.rsplit(char::REPLACEMENT_CHARACTER).next();
                    Ok(format!("{}{}", char::REPLACEMENT_CHARACTER, rest.unwrap_or_default()))
                }
                None => Err(anyhow!("cannot decode token {token}: {cause}")),
            },
        };
        // Whether a token starts with a space can depend on those before it.
        prompt.iter().try_for_each(|&token| step(token).map(drop))?;
        Ok(step)
    }

    fn tokens(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode(text, adds_special_tokens);
        Ok(encoding.map_err(|cause| anyhow!("cannot encode the prompt: {cause}"))?.get_ids().into())
    }

    fn chat(&self, message: &str) -> Result<String> {
        let token = |name| special_token(&self.config, name);
        let variables = json!({
            "messages": [{ "role": "user", "content": message }],
            "add_generation_prompt": true,
            "bos_token": token("bos_token").unwrap_or_default(),
            "eos_token": token("eos_token").unwrap_or_default(),
            "tools": null,
        });
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", |format: String| {
            let now = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
            now.map_err(|cause| {
                minijinja::Error::new(ErrorKind::InvalidOperation, cause.to_string())
            })
        });
        // Jinja reads every kind of line ending as a line feed.
        let template = self.template()?.replace("\r\n", "\n");
        jinja.render_str(&template, Serde(variables)).context("the chat template failed")
    }

    /// It is a file of its own, or in the configuration: alone, or the default of several.
    fn template(&self) -> Result<String> {
        let path = self.folder.join("chat_template.jinja");
        if path.exists() {
            return files::text(&path);
        }
        let given = &self.config["chat_template"];
        let mut named = given.as_array().into_iter().flatten();
        let chosen =
            named.find(|one| one["name"] == "default").map_or(given, |one| &one["template"]);
        let template = chosen.as_str().map(str::to_owned);
        template.with_context(|| format!("{} has no chat template", self.folder.display()))
    }
}

fn special_token<'a>(config: &'a Value, name: &str) -> Option<&'a str> {
    config[name].as_str().or(config[name]["content"].as_str())
}
