// Drives llama.cpp's library on the CPU, as an outside reference.
//   llama-eval logits MODEL OUT.f32 ID...                        the logits after every id: [ids, vocabulary]
//   llama-eval bench MODEL THREADS PROMPT GENERATE DEPTH RUNS    llama-bench's method and JSON, with -fa 0,1
#include <llama.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void errors_only(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

static void require(int ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "llama-eval: %s\n", what);
    exit(1);
}

static int vocabulary(const struct llama_model *model) { return llama_vocab_n_tokens(llama_model_get_vocab(model)); }

static struct llama_context *open_context(struct llama_model *model, int tokens, int threads, int flash) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens;
    params.n_threads = params.n_threads_batch = threads;
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = llama_init_from_model(model, params);
    require(context != NULL, "cannot make a context");
    return context;
}

// Tokens a second over `total` random tokens after the first `depth`, taken `step` at a time.
static double evaluate(struct llama_context *context, int depth, int total, int step) {
    llama_token *ids = malloc(sizeof *ids * total);
    require(ids != NULL, "out of memory");
    for (int i = 0; i < total; i++) ids[i] = rand() % vocabulary(llama_get_model(context));
    require(llama_memory_seq_rm(llama_get_memory(context), 0, depth, -1), "cannot rewind the cache");
    int64_t start = llama_time_us();
    for (int done = 0; done < total; done += step) {
        require(llama_decode(context, llama_batch_get_one(ids + done, step)) == 0, "decoding failed");
        llama_synchronize(context);
    }
    double rate = 1e6 * total / (llama_time_us() - start);
    free(ids);
    return rate;
}

static void bench(struct llama_model *model, int threads, int prompt, int generate, int depth, int runs) {
    const char *separator = "[";
    for (int flash = 0; flash < 2; flash++) {
        struct llama_context *context = open_context(model, depth + prompt + generate, threads, flash);
        if (depth > 0) evaluate(context, 0, depth, depth);
        for (int decoding = 0; decoding < 2; decoding++) {
            int total = decoding ? generate : prompt, step = decoding ? 1 : prompt;
            if (total == 0) continue;
            evaluate(context, depth, step, step);
            double sum = 0;
            for (int run = 0; run < runs; run++) sum += evaluate(context, depth, total, step);
            printf("%s{\"flash_attn\": %d, \"n_prompt\": %d, \"n_gen\": %d, \"avg_ts\": %f}", separator, flash,
                   decoding ? 0 : total, decoding ? total : 0, sum / runs);
            separator = ", ";
        }
        llama_free(context);
    }
    puts("]");
}

static void logits(struct llama_model *model, const char *path, char **ids, int count) {
    // Flash attention on the CPU sums in f16.
    struct llama_context *context = open_context(model, count, 2, 0);
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(ids[i]);
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;
    }
    batch.n_tokens = count;
    require(llama_decode(context, batch) == 0, "decoding failed");
    FILE *out = fopen(path, "wb");
    require(out != NULL, "cannot write the logits");
    for (int i = 0; i < count; i++) fwrite(llama_get_logits_ith(context, i), sizeof(float), vocabulary(model), out);
    require(!ferror(out) && fclose(out) == 0, "cannot write the logits");
}

int main(int argc, char **argv) {
    int benching = argc == 8 && strcmp(argv[1], "bench") == 0;
    require(benching || (argc > 4 && strcmp(argv[1], "logits") == 0), "the usage is at the top of llama_eval.c");
    llama_log_set(errors_only, NULL);
    llama_backend_init();
    ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params params = llama_model_default_params();
    params.devices = no_devices;
    struct llama_model *model = llama_model_load_from_file(argv[2], params);
    require(model != NULL, "cannot load the model");
    if (benching) {
        bench(model, atoi(argv[3]), atoi(argv[4]), atoi(argv[5]), atoi(argv[6]), atoi(argv[7]));
    } else {
        logits(model, argv[3], argv + 4, argc - 4);
    }
    return 0;
}
