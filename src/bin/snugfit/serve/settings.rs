//! The settings that the APIs share, with llama-server's additions.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use snugfit::{Constraint, Effort, Request, Sampling, Tool, ToolChoice};

use super::Server;
use super::failure::{Failure, Result};
use super::fields::Fields;

/// The most replies to one request.
pub const MAX_CHOICES: usize = 128;
/// llama-server's other samplers, with the values at which they do nothing. Its clients often send those.
const IDLE_SAMPLERS: [(&str, i32); 7] = [
    ("typical_p", 1),
    ("mirostat", 0),
    ("dry_multiplier", 0),
    ("xtc_probability", 0),
    ("dynatemp_range", 0),
    ("top_n_sigma", -1),
    ("repeat_last_n", 64),
];

/// How tokens are drawn, and where a reply ends.
pub struct Settings {
    sampling: Sampling,
    seed: Option<u64>,
    penalties: (f32, f32),
    biases: BTreeMap<u32, f32>,
    stops: Vec<String>,
    max_tokens: Option<usize>,
}

impl Settings {
    /// `stop` and `limits` are the API's names for the stop strings and for the most tokens, the preferred one first.
    pub fn read(server: &Server, fields: &mut Fields, stop: &str, limits: &[&str]) -> Result<Self> {
        let usual = server.sampling;
        let repeat_penalty = fields.take("repeat_penalty")?.or(fields.take("repetition_penalty")?);
        let sampling = Sampling {
            temperature: fields.take("temperature")?.unwrap_or(usual.temperature),
            top_k: open_ended(fields, "top_k")?.map_or(usual.top_k, |top_k| top_k.unwrap_or(0)),
            top_p: fields.take("top_p")?.unwrap_or(usual.top_p),
            min_p: fields.take("min_p")?.unwrap_or(usual.min_p),
            repeat_penalty: repeat_penalty.unwrap_or(usual.repeat_penalty),
        };
        let mut max_tokens = None;
        for name in limits {
            max_tokens = max_tokens.or(open_ended(fields, name)?.flatten());
        }
        let mut biases: BTreeMap<u32, f32> = fields.or_default("logit_bias")?;
        if fields.or_default("ignore_eos")? {
            biases.extend(
                (0..server.tokenizer.len() as u32).filter(|&id| server.tokenizer.is_stop(id)).map(|id| (id, -100.0)),
            );
        }
        IDLE_SAMPLERS.into_iter().try_for_each(|(name, value)| fields.only(name, value))?;
        fields.ignore(&["user", "metadata", "safety_identifier", "service_tier"]);
        fields.ignore(&[
            "cache_prompt",
            "prompt_cache_key",
            "prompt_cache_retention",
            "prompt_cache_options",
            "cache_control",
        ]);
        Ok(Self {
            sampling,
            seed: fields.take::<i128>("seed")?.filter(|&seed| seed != -1).map(|seed| seed as u64),
            penalties: (fields.or_default("frequency_penalty")?, fields.or_default("presence_penalty")?),
            biases,
            stops: fields.one_or_more(stop)?,
            max_tokens,
        })
    }

    /// `choice` counts the replies to one prompt, each of which gets its own seed.
    pub fn apply(&self, request: Request, choice: usize) -> Request {
        let request = request.sampling(self.sampling).penalties(self.penalties.0, self.penalties.1);
        let request = self.biases.iter().fold(request, |request, (&id, &bias)| request.bias(id, bias));
        let request =
            self.max_tokens.into_iter().fold(self.stops.iter().fold(request, Request::stop), Request::max_tokens);
        self.seed.map(|seed| seed.wrapping_add(choice as u64)).into_iter().fold(request, Request::seed)
    }
}

/// A number, or -1 for no limit.
fn open_ended<T: serde::de::DeserializeOwned>(fields: &mut Fields, name: &str) -> Result<Option<Option<T>>> {
    if fields.peek(name) == -1 {
        fields.ignore(&[name]);
        return Ok(Some(None));
    }
    Ok(fields.take(name)?.map(Some))
}

/// `n`, for so many prompts.
pub fn choices(fields: &mut Fields, prompts: usize) -> Result<usize> {
    match fields.take::<usize>("n")?.unwrap_or(1) {
        count if (1..=MAX_CHOICES).contains(&count.saturating_mul(prompts)) => Ok(count),
        _ => Err(Failure::invalid(format!(
            "the request asks for no reply, or too many\n  `n` times the prompts can be from 1 to {MAX_CHOICES}"
        ))),
    }
}

/// Whether a stream should end with a chunk of usage.
pub fn includes_usage(fields: &mut Fields) -> Result<bool> {
    let mut options = fields.object("stream_options")?;
    options.only("include_obfuscation", false)?;
    options.or_default("include_usage").and_then(|included| options.finish().map(|()| included))
}

/// The constraint in the API's own `format`, or in `json_schema`, `regex` or `grammar`.
pub fn constraint(fields: &mut Fields, mut format: Fields) -> Result<Option<Constraint>> {
    let own = match format.take::<String>("type")?.as_deref() {
        None | Some("text") => None,
        Some("json_object") => Some(format.take("schema")?.map_or(Constraint::JsonObject, Constraint::JsonSchema)),
        Some("json_schema") => {
            // Chat completions nest what the other APIs have beside the type.
            if format.peek("json_schema").is_object() {
                format = format.object("json_schema").and_then(|nested| format.finish().map(|()| nested))?;
            }
            format.ignore(&["name", "description", "strict"]);
            Some(Constraint::JsonSchema(format.need("schema")?))
        }
        Some(other) => return Err(format.unknown("type", other, "text, json_object or json_schema")),
    };
    format.finish()?;
    let grammar = fields.take::<String>("grammar")?.filter(|text| !text.is_empty());
    if grammar.iter().flat_map(|text| text.lines()).any(|line| line.split_whitespace().take(2).eq(["root", "::="])) {
        return Err(fields.fault("grammar", "is in GBNF\n  convert it to Lark, as llguidance's gbnf_to_lark.py does"));
    }
    let others =
        [fields.take("json_schema")?.map(Constraint::JsonSchema), fields.take("regex")?.map(Constraint::Regex)];
    let mut all = own.into_iter().chain(others.into_iter().flatten()).chain(grammar.map(Constraint::Grammar));
    match (all.next(), all.next()) {
        (first, None) => Ok(first),
        _ => Err(Failure::invalid("the request has more than one constraint\n  give one format, regex or grammar")),
    }
}

/// Applies the effort that a field names.
pub fn reason(request: Request, fields: &mut Fields, name: &str) -> Result<Request> {
    let effort = match fields.take::<String>(name)?.as_deref() {
        None => return Ok(request),
        Some("none") => return Ok(request.thinking(false).effort(Effort::Low)),
        Some("minimal" | "low") => Effort::Low,
        Some("medium") => Effort::Medium,
        Some("high" | "xhigh" | "max") => Effort::High,
        Some(other) => return Err(fields.unknown(name, other, "none, low, medium or high")),
    };
    Ok(request.thinking(true).effort(effort))
}

/// A function's description. `schema` is the API's name for its parameters.
pub fn tool(mut fields: Fields, schema: &str) -> Result<Tool> {
    let parameters = fields.take(schema)?.unwrap_or_else(|| json!({ "type": "object", "properties": {} }));
    let mut tool = Tool::new(fields.need::<String>("name")?, fields.or_default::<String>("description")?, parameters);
    tool.strict = fields.or_default("strict")?;
    fields.finish().map(|()| tool)
}

/// Applies OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`. Chat completions nest a function's fields.
pub fn offer(request: Request, fields: &mut Fields) -> Result<Request> {
    let function = |mut fields: Fields| {
        fields.only("type", "function")?;
        if fields.peek("function").is_object() { fields.object("function") } else { Ok(fields) }
    };
    let tools = fields.objects("tools")?.into_iter().map(|each| tool(function(each)?, "parameters"));
    let tools = tools.collect::<Result<Vec<_>>>()?;
    let request = request.parallel_calls(fields.take("parallel_tool_calls")?.unwrap_or(true));
    let choice = match fields.peek("tool_choice") {
        Value::Object(_) => ToolChoice::Named(function(fields.object("tool_choice")?)?.need("name")?),
        _ => match fields.take::<String>("tool_choice")?.as_deref() {
            None | Some("auto") => ToolChoice::Auto,
            Some("required") => ToolChoice::Required,
            Some("none") => return Ok(request),
            Some(other) => return Err(fields.unknown("tool_choice", other, "none, auto, required or a function")),
        },
    };
    Ok(request.tools(tools).tool_choice(choice))
}
