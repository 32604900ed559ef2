//! Folders and prompts as users give them.

use std::fs;

use cudalane::Device;
use llama_example::{Sampling, Session, Text};
use serde_json::json;
use testkit::Outcome;
use testkit::anyhow::Result;

use crate::folder::{self, CONTEXT, VOCABULARY};
use crate::load;

#[track_caller]
fn assert_names<T>(result: Result<T>, words: &str) {
    let message = format!("{:#}", result.err().expect(words));
    assert!(message.contains(words), "`{words}` is not in: {message}");
}

pub fn bad_folders_are_named() -> Outcome {
    let stream = Device::cpu().stream()?;
    for (changes, words) in [
        (json!({ "architectures": ["GPT2LMHeadModel"] }), "architecture GPT2LMHeadModel"),
        (json!({ "architectures": null, "model_type": "gemma" }), "architecture gemma"),
        (json!({ "rope_scaling": { "rope_type": "yarn" } }), "yarn"),
        (json!({ "rope_scaling": { "type": "linear" } }), "factor"),
        (json!({ "hidden_act": "xielu" }), "xielu"),
        (json!({ "quantization_config": { "bits": 4 } }), "quantized"),
        (json!({ "num_key_value_heads": 0 }), "6 attention heads cannot share 0"),
        (json!({ "num_hidden_layers": 3 }), "lack model.layers.2."),
        (json!({ "tie_word_embeddings": false }), "lack lm_head.weight"),
        (json!({ "intermediate_size": 100 }), "gate_proj.weight has the shape [168, 96]"),
    ] {
        let folder = folder::model(json!({}));
        folder::edit(folder.path(), changes);
        assert_names(load::<f32>(&stream, folder.path()), words);
    }
    for name in ["config.json", "model-00002-of-00002.safetensors"] {
        let folder = folder::model(json!({}));
        let path = folder.path().join(name);
        fs::write(&path, &fs::read(&path)?[..200])?;
        assert_names(load::<f32>(&stream, folder.path()), &format!("{name} is not"));
        fs::remove_file(&path)?;
        assert_names(
            load::<f32>(&stream, folder.path()),
            &format!("cannot read {}", path.display()),
        );
        assert_names(Text::read(folder.path()), "tokenizer.json");
    }
    Ok(())
}

pub fn bad_prompts_are_named() -> Outcome {
    let stream = Device::cpu().stream()?;
    let model = load::<f32>(&stream, folder::model(json!({})).path())?;
    let start = |prompt| Session::new(&stream, &model, &[vec![1], prompt], 4, Sampling::default());
    assert_names(start(vec![]), "prompt 2 is empty");
    assert_names(
        start(vec![1; CONTEXT + 1]),
        "151 tokens, which is past the model's context of 150",
    );
    assert_names(start(vec![VOCABULARY as u32]), "has token 203");
    Ok(())
}

pub fn first_tokens_and_stray_bytes() -> Outcome {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let vocabulary = json!({ "?": 0, "<s>": 1, "a": 2, "<0x0A>": 3, "<0xF0>": 4 });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "decoder": { "type": "ByteFallback" },
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
    });
    folder::write(folder, "tokenizer.json", tokenizer);
    assert_eq!(Text::read(folder)?.encode("a")?, [2]);
    let config = json!({ "add_bos_token": true, "bos_token": "<s>" });
    folder::write(folder, "tokenizer_config.json", config);
    let text = Text::read(folder)?;
    assert_eq!([text.encode("a")?, text.encode("<s> a")?], [[1, 2]; 2]);
    let reply = [3, 4, 2, 2].into_iter().map(text.decoder(&[2])?);
    assert_eq!(reply.collect::<Result<String>>()?, "\n\u{fffd}aa");
    Ok(())
}

pub fn chat_templates_in_every_form() -> Outcome {
    const TEMPLATE: &str = "{{ bos_token }}\n{% for m in messages %}\n  {{ m.content.strip() }}\n\
                            {% endfor %}\n{% if add_generation_prompt %}bot{% endif %}\n";
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let vocabulary = json!({ "?": 0, "<s>": 1, "hello": 2, "bot": 3 });
    let tokenizer = json!({
        "pre_tokenizer": { "type": "WhitespaceSplit" },
        "truncation": { "direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0 },
        "model": { "type": "WordLevel", "vocab": vocabulary, "unk_token": "?" },
    });
    fs::write(folder.join("tokenizer.json"), format!("\u{feff}{tokenizer}"))?;
    let chat = |config| {
        folder::write(folder, "tokenizer_config.json", config);
        Text::read(folder)?.encode_chat(" hello ")
    };
    assert_names(chat(json!({})), "has no chat template");
    assert_names(chat(json!({ "chat_template": "{{ raise_exception('no users') }}" })), "no users");
    assert_eq!(chat(json!({ "bos_token": "<s>", "chat_template": TEMPLATE }))?, [1, 2, 3]);
    let dated = "{% if strftime_now('%Y') | int > 2024 %}bot{% endif %}";
    assert_eq!(chat(json!({ "chat_template": dated }))?, [3]);
    let named =
        json!([{ "name": "tools", "template": "?" }, { "name": "default", "template": TEMPLATE }]);
    assert_eq!(
        chat(json!({ "bos_token": { "content": "<s>" }, "chat_template": named }))?,
        [1, 2, 3]
    );
    fs::write(
        folder.join("chat_template.jinja"),
        format!("\u{feff}{}", TEMPLATE.replace('\n', "\r\n")),
    )?;
    assert_eq!(chat(json!({ "bos_token": "<s>" }))?, [1, 2, 3]);
    Ok(())
}
