/* Makes the FTB calls that standard input names, one a line with tabs between the words, and
 * answers each with a line. Clients and subscriptions are numbered. It exits without disconnecting.
 */
#include "support.h"

static FTB_client_handle_t clients[128];
static FTB_subscribe_handle_t subscriptions[128];
static FTB_event_handle_t last_published, last_received;

static int connect_client(FTB_client_handle_t *client, char **words) {
    FTB_client_t info = describe(words[0], words[1], "POLLING");
    memcpy(info.client_jobid, words[2], strnlen(words[2], sizeof info.client_jobid - 1) + 1);
    return FTB_Connect(&info, client);
}

static int declare(FTB_client_handle_t client, char **words) {
    FTB_event_info_t event;
    snprintf(event.event_name, sizeof event.event_name, "%s", words[0]);
    snprintf(event.severity, sizeof event.severity, "%s", words[1]);
    return FTB_Declare_publishable_events(client, NULL, &event, 1);
}

static int publish_hex(FTB_client_handle_t client, const char *name, const char *hex, int count) {
    FTB_event_properties_t properties = {.event_type = 1};
    for (size_t i = 0; i < strlen(hex) / 2; i++)
        sscanf(hex + 2 * i, "%2hhx", (unsigned char *)&properties.event_payload[i]);
    int code = 0;
    while (count-- && !code)
        code = FTB_Publish(client, name, &properties, &last_published);
    return code;
}

static int respond(FTB_client_handle_t client, const char *name, const FTB_event_handle_t *to) {
    FTB_event_properties_t properties = {.event_type = 2};
    memcpy(properties.event_payload, to, sizeof *to);
    return FTB_Publish(client, name, &properties, &last_published);
}

static int show(FTB_receive_event_t event) {
    printf("%s\t%s\t%s\t%s\t%s\t%s\t%d\t", event.event_space, event.event_name, event.severity,
           event.client_jobid, event.client_name, event.incoming_src.hostname, event.seqnum);
    for (int i = 0; i < FTB_MAX_PAYLOAD_DATA; i++)
        printf("%02x", (unsigned char)event.event_payload[i]);
    printf("\t");
    return FTB_Get_event_handle(event, &last_received);
}

static int obey(const char *verb, int number, char **words) {
    if (!strcmp(verb, "connect"))
        return connect_client(&clients[number], words);
    if (!strcmp(verb, "declare"))
        return declare(clients[number], words);
    if (!strcmp(verb, "schema"))
        return FTB_Declare_publishable_events(clients[number], words[0], NULL, 0);
    if (!strcmp(verb, "publish"))
        return publish_hex(clients[number], words[0], words[1], atoi(words[2]));
    if (!strcmp(verb, "respond"))
        return respond(clients[number], words[0], &last_received);
    if (!strcmp(verb, "follow-up"))
        return respond(clients[number], words[0], &last_published);
    if (!strcmp(verb, "compare"))
        return FTB_Compare_event_handles(last_published, last_received);
    if (!strcmp(verb, "subscribe"))
        return FTB_Subscribe(&subscriptions[number], clients[atoi(words[0])], words[1], NULL, NULL);
    if (!strcmp(verb, "poll"))
        return poll_code(subscriptions[number]);
    if (!strcmp(verb, "next"))
        return show(next_event(subscriptions[number]));
    EXPECT_TEXT(verb, "disconnect");
    return FTB_Disconnect(clients[number]);
}

int main(void) {
    char line[4096];
    while (fgets(line, sizeof line, stdin)) {
        char *rest = line, *words[5];
        line[strcspn(line, "\n")] = '\0';
        for (int i = 0; i < COUNT(words); i++)
            words[i] = rest ? strsep(&rest, "\t") : "";
        printf("%d\n", obey(words[0], atoi(words[1]), words + 2));
        fflush(stdout);
    }
    return 0;
}
