// Answers a question through the C library. docs/c.md tells how to build it.
//
//   chat MODEL QUESTION

#include <stdio.h>

#include "snugfit.h"

// Prints the answer as it comes. False if the engine failed.
static bool answer(SnugfitEngine *engine) {
    for (;;) {
        SnugfitEvent event;
        switch (snugfit_poll(engine, &event)) {
        case SNUGFIT_EVENT_KIND_ERROR:
            return false;
        case SNUGFIT_EVENT_KIND_TEXT:
            fwrite(event.text, 1, event.length, stdout);
            fflush(stdout);
            break;
        case SNUGFIT_EVENT_KIND_DONE:
            printf("\n(%zu tokens read, %zu written)\n", event.prompt_tokens, event.generated_tokens);
            return true;
        default:
            break;
        }
    }
}

int main(int count, char **arguments) {
    if (count != 3) {
        fprintf(stderr, "usage: chat MODEL QUESTION\n");
        return 2;
    }
    SnugfitOptions options = {.context = 2048};
    SnugfitEngine *engine = snugfit_engine_load(arguments[1], &options);
    SnugfitRequest *request = snugfit_request_chat();
    bool done = engine && snugfit_request_add_message(request, "user", arguments[2]) &&
                snugfit_request_set_sampling(request, 0, 0, 1, 0, 1) && snugfit_request_set_max_tokens(request, 256) &&
                snugfit_submit(engine, request, NULL) && answer(engine);
    if (!done) {
        fprintf(stderr, "error: %s\n", snugfit_error());
    }
    snugfit_request_free(request);
    snugfit_engine_free(engine);
    return !done;
}
