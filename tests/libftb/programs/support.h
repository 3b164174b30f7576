/* What the test programs share. Each run has a category of its own, so runs can share a bus. */
#pragma once

#include <libftb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define PATIENCE_S 60
#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

#define EXPECT(found, wanted)                                                                      \
    do {                                                                                           \
        long is = (long)(found), should = (long)(wanted);                                          \
        if (is != should) {                                                                        \
            printf("%s:%d: %s is %ld, not %ld\n", __FILE__, __LINE__, #found, is, should);         \
            fflush(stdout);                                                                        \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)
#define OK(call) EXPECT(call, FTB_SUCCESS)
#define EXPECT_TEXT(found, wanted) EXPECT(strcmp(found, wanted), 0)

#define UNTIL(condition)                                                                           \
    for (time_t limit = time(NULL) + PATIENCE_S; !(condition); usleep(500))                        \
    EXPECT(time(NULL) < limit, 1)

typedef int callback_function(FTB_receive_event_t *, void *);

struct scenario {
    const char *name;
    void (*run)(void);
};
#define SCENARIO(function) {#function, function}

static char own_space[FTB_MAX_EVENTSPACE];

static inline int run_scenario(const struct scenario *scenarios, int count, const char *name) {
    snprintf(own_space, sizeof own_space, "Test.P%d.Main", (int)getpid());
    for (int i = 0; i < count; i++) {
        if (strcmp(name, scenarios[i].name) == 0) {
            scenarios[i].run();
            return 0;
        }
    }
    return 2;
}

/* Like real callers, it leaves garbage in what it does not set. */
static inline FTB_client_t describe(const char *space, const char *name, const char *style) {
    FTB_client_t info;
    memset(&info, 0xA5, sizeof info);
    snprintf(info.event_space, sizeof info.event_space, "%s", space);
    snprintf(info.client_name, sizeof info.client_name, "%s", name);
    strcpy(info.client_jobid, "");
    snprintf(info.client_subscription_style, sizeof info.client_subscription_style,
             "FTB_SUBSCRIPTION_%s", style);
    info.client_polling_queue_len = -1;
    return info;
}

static inline FTB_client_handle_t join_as(FTB_client_t info) {
    static const FTB_event_info_t events[] = {
        {"NOTE", "info"},
        {"MARK", "fatal"},
        {"Ask", "Warning"},
        {"ANSWER", "error"},
    };
    FTB_client_handle_t client;
    OK(FTB_Connect(&info, &client));
    OK(FTB_Declare_publishable_events(client, NULL, events, COUNT(events)));
    return client;
}

static inline FTB_client_handle_t join(const char *name, const char *style) {
    return join_as(describe(own_space, name, style));
}

static inline void subscribe_into(FTB_subscribe_handle_t *subscription, FTB_client_handle_t client,
                                  const char *more, callback_function *callback, void *argument) {
    char filter[256];
    snprintf(filter, sizeof filter, "event_space=%s%s%s", own_space, *more ? " , " : "", more);
    OK(FTB_Subscribe(subscription, client, filter, callback, argument));
}

static inline FTB_subscribe_handle_t subscribe(FTB_client_handle_t client, const char *more,
                                               callback_function *callback, void *argument) {
    FTB_subscribe_handle_t subscription;
    subscribe_into(&subscription, client, more, callback, argument);
    return subscription;
}

static inline FTB_event_handle_t publish(FTB_client_handle_t client, const char *name) {
    FTB_event_handle_t handle;
    OK(FTB_Publish(client, name, NULL, &handle));
    return handle;
}

static inline FTB_receive_event_t next_event(FTB_subscribe_handle_t subscription) {
    FTB_receive_event_t event;
    int code;
    UNTIL((code = FTB_Poll_event(subscription, &event)) != FTB_GOT_NO_EVENT);
    OK(code);
    return event;
}

static inline int poll_code(FTB_subscribe_handle_t subscription) {
    FTB_receive_event_t event;
    return FTB_Poll_event(subscription, &event);
}

static inline int count_call(FTB_receive_event_t *event, void *counter) {
    (void)event;
    ++*(_Atomic int *)counter;
    return -1;
}
