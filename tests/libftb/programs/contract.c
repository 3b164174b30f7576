/* What FTB promises its callers, one scenario a run. */
#include "support.h"

static int connect_code(FTB_client_t info) {
    FTB_client_handle_t client;
    return FTB_Connect(&info, &client);
}

static void connect_checks_in_the_order_of_the_original(void) {
    const char *spaces[] = {"", "a", "a.b", "a.b.c.d", "a..c", "a.b.", "a.b-c.d", "a.b.\xe9"};
    FTB_client_t info = describe("bad", "one", "SOMETIMES");
    memset(info.client_name, 'x', sizeof info.client_name);
    EXPECT(FTB_Connect(&info, NULL), -6);
    EXPECT(FTB_Connect(NULL, &(FTB_client_handle_t){0}), -6);
    EXPECT(connect_code(info), -3);
    strcpy(info.client_subscription_style, "ftb_subscription_none");
    for (int i = 0; i < COUNT(spaces); i++) {
        strcpy(info.event_space, spaces[i]);
        EXPECT(connect_code(info), -2);
    }
    memset(info.event_space, 'x', sizeof info.event_space);
    info.event_space[1] = info.event_space[3] = '.';
    EXPECT(connect_code(info), -2);
    info.event_space[63] = '\0';
    EXPECT(connect_code(info), -4);
    info.client_name[15] = '\0';
    memset(info.client_jobid, '7', sizeof info.client_jobid);
    EXPECT(connect_code(info), -4);
    info.client_jobid[15] = '\0';
    OK(connect_code(info));
    OK(connect_code(describe("all.all.all", "", "NONE")));
    OK(connect_code(describe("a.b.c", "one", "NONE")));
    EXPECT(connect_code(describe("other.B.C", "ONE", "BOTH")), -5);
    OK(connect_code(describe("a.b.c", "two", "NONE")));
}

static void handles_die_with_their_client(void) {
    FTB_client_handle_t one = join("one", "BOTH"), two = join("two", "BOTH"), blank = {0};
    FTB_subscribe_handle_t subscription = subscribe(one, "", NULL, NULL);
    FTB_event_handle_t event;
    EXPECT(one.valid, 1);
    EXPECT(FTB_Publish(blank, "NOTE", NULL, &event), -9);
    OK(FTB_Disconnect(one));
    for (int code = -9; code <= -1; code += 8) {
        EXPECT(FTB_Declare_publishable_events(one, NULL, NULL, 0), code);
        EXPECT(FTB_Publish(one, "NOTE", NULL, &event), code);
        EXPECT(FTB_Subscribe(&subscription, one, "", NULL, NULL), code);
        EXPECT(poll_code(subscription), code);
        EXPECT(FTB_Unsubscribe(&subscription), code);
        EXPECT(FTB_Disconnect(one), code);
        EXPECT(FTB_Disconnect(two), code == -9 ? 0 : -1);
    }
    one = join("one", "BOTH");
    subscription = subscribe(one, "", NULL, NULL);
    publish(one, "NOTE");
    EXPECT(next_event(subscription).seqnum, 1);
}

static void only_declared_events_are_published(void) {
    FTB_client_handle_t client = join("one", "NONE");
    FTB_event_handle_t event;
    FTB_event_info_t more[100] = {{"GOOD", "info"}, {"bad-name", "info"}, {"X", "dire"}};
    OK(FTB_Declare_publishable_events(client, NULL, NULL, 0));
    EXPECT(FTB_Declare_publishable_events(client, NULL, more, 2), -8);
    EXPECT(FTB_Declare_publishable_events(client, NULL, more + 2, 1), -8);
    EXPECT(FTB_Declare_publishable_events(client, "/no/such; file", more, 1), -11);
    EXPECT(FTB_Publish(client, "GOOD", NULL, &event), -12);
    FTB_event_info_t repeated[] = {{"note", "info"}, {"AFTER_A_REPEAT", "info"}};
    OK(FTB_Declare_publishable_events(client, NULL, repeated, 2));
    publish(client, "after_a_repeat");
    for (int i = 0; i < COUNT(more); i++) {
        snprintf(more[i].event_name, sizeof more[i].event_name, "E%030d", i);
        strcpy(more[i].severity, "info");
    }
    OK(FTB_Declare_publishable_events(client, NULL, more, 95));
    EXPECT(FTB_Declare_publishable_events(client, NULL, more + 95, 1), -1);
    publish(client, "E000000000000000000000000000094");
    EXPECT(FTB_Publish(client, "E0000000000000000000000000000941", NULL, &event), -12);
    EXPECT(FTB_Publish(client, "", NULL, &event), -12);
    EXPECT(FTB_Publish(client, NULL, NULL, &event), -12);
    EXPECT(FTB_Publish(client, "", NULL, NULL), -6);
    EXPECT(FTB_Publish(client, "NOTE", &(FTB_event_properties_t){.event_type = 0}, &event), -13);
    EXPECT(FTB_Publish(client, "NOTE", &(FTB_event_properties_t){.event_type = 3}, &event), -13);
}

static void a_style_allows_only_its_mechanisms(void) {
    const char *styles[] = {"NONE", "POLLING", "NOTIFY", "BOTH"};
    static _Atomic int calls;
    for (int style = 0; style < COUNT(styles); style++) {
        FTB_client_handle_t client = join("one", styles[style]);
        FTB_subscribe_handle_t polled, called;
        EXPECT(FTB_Subscribe(NULL, client, "", NULL, NULL), -6);
        EXPECT(FTB_Subscribe(&polled, client, "jobid=none", NULL, NULL), style & 1 ? 0 : -7);
        EXPECT(FTB_Subscribe(&called, client, "jobid=none", count_call, &calls),
               style & 2 ? 0 : -7);
        if (style & 2)
            EXPECT(poll_code(called), style & 1 ? -17 : -7);
        if (style & 1) {
            FTB_subscribe_handle_t copy = polled;
            EXPECT(FTB_Subscribe(&called, client, NULL, NULL, NULL), -14);
            EXPECT(FTB_Poll_event(polled, NULL), -6);
            EXPECT(poll_code(polled), -17);
            OK(FTB_Unsubscribe(&polled));
            EXPECT(polled.valid, 0);
            EXPECT(FTB_Unsubscribe(&polled), -9);
            EXPECT(poll_code(polled), -9);
            EXPECT(poll_code(copy), -9);
        }
        OK(FTB_Disconnect(client));
    }
}

static void an_event_arrives_as_it_was_published(void) {
    FTB_client_t info = describe(own_space, "mvapich2 2.3.7", "POLLING");
    sprintf(info.client_jobid, "J%d", (int)getpid());
    FTB_client_handle_t client = join_as(info);
    FTB_subscribe_handle_t subscription = subscribe(client, "", NULL, NULL);
    FTB_event_properties_t sent[6] = {{1, ""}, {1, "caf\xc3\xa9\n"}, {1, "caf\xe9"}, {1, "a\0b"}};
    sent[4].event_type = sent[5].event_type = 1;
    for (int i = 0; i < FTB_MAX_PAYLOAD_DATA; i++) {
        sent[4].event_payload[i] = (char)(i * 7);
        sent[5].event_payload[i] = 'x';
    }
    for (int i = 0; i < COUNT(sent); i++) {
        FTB_event_handle_t handle;
        struct tm started;
        OK(FTB_Publish(client, "aSK", &sent[i], &handle));
        FTB_receive_event_t event = next_event(subscription);
        OK(memcmp(event.event_payload, sent[i].event_payload, FTB_MAX_PAYLOAD_DATA));
        EXPECT_TEXT(event.event_space, own_space);
        EXPECT_TEXT(event.event_name, "aSK");
        EXPECT_TEXT(event.severity, "Warning");
        EXPECT_TEXT(event.client_name, info.client_name);
        EXPECT_TEXT(event.client_jobid, info.client_jobid);
        EXPECT_TEXT(event.incoming_src.hostname, "127.0.0.1");
        EXPECT(*strptime(event.incoming_src.pid_starttime, "%a_%b_%d_%j_%H:%M:%S", &started), 0);
        EXPECT(event.incoming_src.pid, getpid());
        EXPECT(event.seqnum, i + 1);
        EXPECT(event.event_type, 1);
        EXPECT(event.client_extension, 0);
    }
}

static int answer(FTB_receive_event_t *question, void *client) {
    FTB_event_properties_t response = {.event_type = 2};
    FTB_event_handle_t handle;
    OK(FTB_Get_event_handle(*question, &handle));
    memcpy(response.event_payload, &handle, sizeof handle);
    memcpy(response.event_payload + sizeof handle, &(int){28}, sizeof(int));
    return FTB_Publish(*(FTB_client_handle_t *)client, "ANSWER", &response, &handle);
}

static void a_response_carries_the_handle_of_its_question(void) {
    FTB_client_handle_t asker = join("caf\xe9", "POLLING"), answerer = join("two", "NOTIFY");
    FTB_subscribe_handle_t answers = subscribe(asker, "event_name=answer", NULL, NULL);
    subscribe(answerer, "event_name=ask,client_name=CAF\xe9", answer, &answerer);
    FTB_event_handle_t asked = publish(asker, "ASK"), other = publish(asker, "ASK"), answered;
    FTB_receive_event_t response = next_event(answers);
    EXPECT(response.event_type, 2);
    memcpy(&answered, response.event_payload, sizeof answered);
    OK(memcmp(response.event_payload + sizeof answered, &(int){28}, sizeof(int)));
    OK(FTB_Compare_event_handles(asked, answered));
    EXPECT(FTB_Compare_event_handles(other, answered), -18);

    FTB_client_id_t *id = &other.client_id;
    FTB_location_id_t *at = &other.location_id;
    void *compared[] = {other.event_name,  other.severity,  id->region, id->comp_cat,
                        id->comp,          id->client_name, &id->ext,   at->hostname,
                        at->pid_starttime, &at->pid};
    for (int i = 0; i < COUNT(compared); i++) {
        other = answered;
        other.event_name[20] = 'x'; /* after the NUL */
        OK(FTB_Compare_event_handles(answered, other));
        *(char *)compared[i] ^= 1;
        EXPECT(FTB_Compare_event_handles(answered, other), -18);
    }
    EXPECT(FTB_Get_event_handle(response, NULL), -6);
    strcpy(response.event_space, "a.b");
    EXPECT(FTB_Get_event_handle(response, &other), -2);
    OK(FTB_Disconnect(answerer));
}

static void a_subscription_begins_between_two_publishes(void) {
    FTB_client_handle_t client = join("one", "POLLING"), other = join("two", "NONE");
    for (int round = 0; round < 10; round++) {
        publish(other, "NOTE");
        FTB_subscribe_handle_t subscription = subscribe(client, "", NULL, NULL);
        uint16_t after = publish(other, "NOTE").seqnum;
        EXPECT(next_event(subscription).seqnum, after);
        OK(FTB_Unsubscribe(&subscription));
    }
}

static void an_event_reaches_a_client_once(void) {
    static _Atomic int first, second, other_client;
    FTB_client_handle_t client = join("one", "BOTH"), other = join("two", "NOTIFY");
    FTB_subscribe_handle_t all = subscribe(client, "", NULL, NULL);
    FTB_subscribe_handle_t notes = subscribe(client, "event_name=NOTE", NULL, NULL);
    FTB_subscribe_handle_t marks = subscribe(client, "event_name=MARK", NULL, NULL);
    subscribe(client, "severity=warning,client_name=one", count_call, &first);
    subscribe(client, "severity=warning,client_name=all", count_call, &second);
    subscribe(other, "event_name=ASK", count_call, &other_client);
    const char *names[] = {"ANSWER", "ASK", "NOTE", "NOTE", "ASK"};
    for (int i = 0; i < COUNT(names); i++)
        publish(client, names[i]);
    publish(other, "ASK");
    publish(client, "MARK");
    next_event(marks);
    EXPECT(next_event(notes).seqnum, 3);
    EXPECT(next_event(all).seqnum, 1);
    EXPECT(next_event(all).seqnum, 4);
    EXPECT(poll_code(all), -17);
    EXPECT(poll_code(notes), -17);
    UNTIL(second == 1 && other_client == 3);
    EXPECT(first, 2);
}

static void a_full_queue_drops_the_oldest_of_the_least_severe(void) {
    static _Atomic int ended;
    FTB_client_t info = describe(own_space, "short", "BOTH");
    info.client_polling_queue_len = 4;
    FTB_client_handle_t client = join_as(info), usual = join("usual", "BOTH");
    FTB_subscribe_handle_t all = subscribe(client, "", NULL, NULL);
    FTB_subscribe_handle_t notes = subscribe(usual, "event_name=NOTE", NULL, NULL);
    subscribe(client, "event_name=ANSWER", count_call, &ended);
    subscribe(usual, "event_name=ANSWER", count_call, &ended);
    publish(client, "MARK");
    publish(client, "ASK");
    for (int i = 3; i <= 100; i++)
        publish(client, "NOTE");
    publish(client, "ANSWER");
    UNTIL(ended == 2);
    const int kept[] = {1, 2, 99, 100};
    for (int i = 0; i < COUNT(kept); i++)
        EXPECT(next_event(all).seqnum, kept[i]);
    EXPECT(poll_code(all), -17);
    EXPECT(next_event(notes).seqnum, 100 - FTB_DEFAULT_POLLING_Q_LEN + 1);
}

static void changing_subscriptions_loses_and_repeats_nothing(void) {
    FTB_client_t info = describe(own_space, "one", "POLLING");
    info.client_polling_queue_len = 1000;
    FTB_client_handle_t client = join_as(info);
    FTB_subscribe_handle_t notes = subscribe(client, "event_name=NOTE", NULL, NULL);
    for (int i = 1; i <= 300; i++) {
        publish(client, "NOTE");
        if (i % 20 == 0) {
            FTB_subscribe_handle_t passing = subscribe(client, "", NULL, NULL);
            OK(FTB_Unsubscribe(&passing));
        }
    }
    for (int i = 1; i <= 300; i++)
        EXPECT(next_event(notes).seqnum, i);
}

int main(int argc, char **argv) {
    const struct scenario scenarios[] = {
        SCENARIO(connect_checks_in_the_order_of_the_original),
        SCENARIO(handles_die_with_their_client),
        SCENARIO(only_declared_events_are_published),
        SCENARIO(a_style_allows_only_its_mechanisms),
        SCENARIO(an_event_arrives_as_it_was_published),
        SCENARIO(a_response_carries_the_handle_of_its_question),
        SCENARIO(a_subscription_begins_between_two_publishes),
        SCENARIO(an_event_reaches_a_client_once),
        SCENARIO(a_full_queue_drops_the_oldest_of_the_least_severe),
        SCENARIO(changing_subscriptions_loses_and_repeats_nothing),
    };
    return run_scenario(scenarios, COUNT(scenarios), argv[argc - 1]);
}
