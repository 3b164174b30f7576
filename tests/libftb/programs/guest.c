/* The library as a guest among its host's threads, signals and children. One scenario a run. */
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "support.h"

#define THREADS 4

static FTB_client_handle_t client;
static FTB_subscribe_handle_t subscription;
static _Atomic int calls, released;

static int unsubscribe_self(FTB_receive_event_t *event, void *unused) {
    (void)unused;
    EXPECT(event->seqnum, 1);
    OK(FTB_Unsubscribe(&subscription));
    return 0;
}

static void a_callback_can_unsubscribe(void) {
    client = join("one", "BOTH");
    FTB_subscribe_handle_t polled = subscribe(client, "", NULL, NULL);
    subscribe_into(&subscription, client, "", unsubscribe_self, NULL);
    for (int i = 0; i < 20; i++)
        publish(client, "NOTE");
    int sum = 0;
    for (int i = 1; i < 20; i++)
        sum += next_event(polled).seqnum;
    EXPECT(sum, 20 * 21 / 2 - 1);
    OK(FTB_Disconnect(client));
}

static int disconnect_other(FTB_receive_event_t *event, void *other) {
    (void)event;
    calls++;
    UNTIL(calls == 2);
    OK(FTB_Disconnect(*(FTB_client_handle_t *)other));
    released++;
    return 0;
}

static void callbacks_can_disconnect_each_other(void) {
    static FTB_client_handle_t one, two;
    one = join("one", "NOTIFY"), two = join("two", "NOTIFY");
    subscribe(one, "", disconnect_other, &two);
    subscribe(two, "", disconnect_other, &one);
    publish(one, "NOTE");
    UNTIL(released == 2);
    EXPECT(FTB_Disconnect(one), -1);
}

static void a_callback_can_disconnect_its_own_client(void) {
    calls = 1;
    client = join("one", "NOTIFY");
    subscribe(client, "", disconnect_other, &client);
    publish(client, "NOTE");
    UNTIL(released);
    EXPECT(FTB_Disconnect(client), -1);
}

static int finish_late(FTB_receive_event_t *event, void *unused) {
    (void)event, (void)unused;
    FTB_subscribe_handle_t refused;
    calls++;
    UNTIL(FTB_Subscribe(&refused, client, "", NULL, NULL) == FTB_ERR_INVALID_HANDLE);
    publish(client, "ANSWER");
    released++;
    return 0;
}

static void disconnect_waits_for_a_running_callback(void) {
    FTB_subscribe_handle_t answers =
        subscribe(join("two", "POLLING"), "severity=error", NULL, NULL);
    client = join("one", "NOTIFY");
    subscribe(client, "event_name=NOTE", finish_late, NULL);
    publish(client, "NOTE");
    UNTIL(calls);
    OK(FTB_Disconnect(client));
    EXPECT(released, 1);
    next_event(answers);
}

static int check_order_once_released(FTB_receive_event_t *event, void *unused) {
    (void)unused;
    UNTIL(released);
    EXPECT(event->seqnum, ++calls);
    return 0;
}

static void a_slow_callback_misses_nothing(void) {
    enum { EVENTS = 2500 }; /* more than its queue and its credit together */
    client = join("slow", "NOTIFY");
    subscribe(client, "", check_order_once_released, NULL);
    FTB_subscribe_handle_t marks = subscribe(join("two", "POLLING"), "event_name=MARK", NULL, NULL);
    for (int i = 1; i <= EVENTS; i++)
        publish(client, i < EVENTS ? "NOTE" : "MARK");
    next_event(marks);
    released = 1;
    UNTIL(calls == EVENTS);
}

static void *come_and_go(void *name) {
    for (int round = 0; round < 8; round++) {
        char own[32];
        _Atomic int heard = 0;
        FTB_client_handle_t passing = join(name, "BOTH");
        snprintf(own, sizeof own, "client_name=%s", (char *)name);
        if (round % 2) {
            subscribe(passing, own, count_call, &heard);
            publish(passing, "NOTE");
            UNTIL(heard);
        }
        OK(FTB_Disconnect(passing));
    }
    return NULL;
}

static void *publish_many(void *unused) {
    for (int i = 0; i < 100; i++)
        publish(client, "NOTE");
    return unused;
}

static void in_threads(void *(*work)(void *)) {
    static char names[THREADS][2] = {"a", "b", "c", "d"};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        OK(pthread_create(&threads[i], NULL, work, names[i]));
    for (int i = 0; i < THREADS; i++)
        OK(pthread_join(threads[i], NULL));
}

static void threads_connect_and_disconnect_at_once(void) {
    in_threads(come_and_go);
}

static void threads_share_a_client(void) {
    released = 1;
    client = join("one", "NOTIFY");
    subscribe(client, "", check_order_once_released, NULL);
    in_threads(publish_many);
    UNTIL(calls == THREADS * 100);
}

static void signals_are_left_to_the_host(void) {
    client = join("one", "NOTIFY");
    subscribe(client, "", count_call, &calls);
    sigset_t awaited;
    int number;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &awaited, NULL));
    OK(kill(getpid(), SIGUSR1)); /* fatal, if any thread would take it */
    publish(client, "NOTE");
    UNTIL(calls);
    OK(sigwait(&awaited, &number));
}

static void poll_in_handler(int number) {
    (void)number;
    released |= poll_code(subscription) == FTB_ERR_GENERAL;
}

static void a_signal_handler_that_interrupts_a_call_is_turned_away(void) {
    subscription = subscribe(join("one", "POLLING"), "", NULL, NULL);
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = poll_in_handler}, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    while (!released)
        EXPECT(poll_code(subscription), FTB_GOT_NO_EVENT);
    OK(setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL));
}

static void a_warning_raises_no_sigpipe(void) {
    int ends[2], errors = dup(STDERR_FILENO);
    signal(SIGPIPE, SIG_DFL);
    client = join("one", "NONE");
    OK(pipe(ends));
    close(ends[0]);
    dup2(ends[1], STDERR_FILENO);
    EXPECT(FTB_Declare_publishable_events(client, "/no/such/file", NULL, 0), -11);
    dup2(errors, STDERR_FILENO);
}

/* ThreadSanitizer cannot follow a thread that starts after such a fork. */
static void a_forked_child_publishes_and_repeats_nothing(void) {
    client = join("one", "BOTH");
    subscription = subscribe(client, "", NULL, NULL);
    subscribe(client, "event_name=ANSWER", count_call, &calls);
    publish(client, "ANSWER");
    UNTIL(calls);
    publish(client, "NOTE");
    pid_t child = fork();
    if (!child) {
        EXPECT(poll_code(subscription), -9);
        publish(client, "ASK");
        OK(FTB_Disconnect(client));
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0), child);
    EXPECT(status, 0);
    publish(client, "MARK");
    int from_child = 0;
    for (int i = 0; i < 2; i++)
        from_child += next_event(subscription).incoming_src.pid == child;
    EXPECT(from_child, 1);
    EXPECT_TEXT(next_event(subscription).event_name, "MARK");
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(a_callback_can_unsubscribe),
        SCENARIO(callbacks_can_disconnect_each_other),
        SCENARIO(a_callback_can_disconnect_its_own_client),
        SCENARIO(disconnect_waits_for_a_running_callback),
        SCENARIO(a_slow_callback_misses_nothing),
        SCENARIO(threads_connect_and_disconnect_at_once),
        SCENARIO(threads_share_a_client),
        SCENARIO(signals_are_left_to_the_host),
        SCENARIO(a_signal_handler_that_interrupts_a_call_is_turned_away),
        SCENARIO(a_warning_raises_no_sigpipe),
        SCENARIO(a_forked_child_publishes_and_repeats_nothing),
    };
    return run_scenario(scenarios, COUNT(scenarios), argv[argc - 1]);
}
