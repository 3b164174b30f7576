/* Implements the list of clients, and each client's subscriptions and queues. */
#include "client.h"

#include <stdlib.h>

#include "filter.h"
#include "host.h"
#include "identity.h"

struct client *clients;

/* Returns the flags of a subscription style, or -1 for an unknown name. */
static int style_named(struct text name) {
    static const char *const names[] = {
        [FTB_SUBSCRIPTION_NONE] = "FTB_SUBSCRIPTION_NONE",
        [FTB_SUBSCRIPTION_POLLING] = "FTB_SUBSCRIPTION_POLLING",
        [FTB_SUBSCRIPTION_NOTIFY] = "FTB_SUBSCRIPTION_NOTIFY",
        [FTB_SUBSCRIPTION_POLLING | FTB_SUBSCRIPTION_NOTIFY] = "FTB_SUBSCRIPTION_BOTH",
    };
    int style = sizeof names / sizeof *names - 1;
    while (style >= 0 && !text_same(name, text_of(names[style])))
        style--;
    return style;
}

/* Returns the client's job id. Hydra leaves that field uninitialized, so an id counts as none if
 * it is not printable, or if it is Hydra's and has no NUL. */
static struct text job_id_of(const FTB_client_t *info) {
    struct text id = FIELD(info->client_jobid);
    bool unended = id.size == sizeof info->client_jobid;
    bool hydra = text_same(FIELD(info->event_space), text_of("ftb.mpi.hydra"));
    return text_is_readable(id, "") && !(unended && hydra) ? id : text_of("");
}

/* Finds a client by its category, component and name. The region is not compared. */
static struct client *client_named(const FTB_client_id_t *id) {
    for (struct client *client = clients; client; client = client->next) {
        const FTB_client_id_t *its = &client->handle.client_id;
        if (SAME_FIELD(its->comp, id->comp) && SAME_FIELD(its->comp_cat, id->comp_cat) &&
            SAME_FIELD(its->client_name, id->client_name))
            return client;
    }
    return NULL;
}

int client_add(const FTB_client_t *info, FTB_client_handle_t *handle) {
    FTB_client_handle_t made = {.valid = 1};
    struct text name = FIELD(info->client_name), job = job_id_of(info);
    int style = style_named(FIELD(info->client_subscription_style));
    if (style < 0)
        return FTB_ERR_SUBSCRIPTION_STYLE;
    if (!split_space(FIELD(info->event_space), &made.client_id))
        return FTB_ERR_EVENTSPACE_FORMAT;
    if (name.size >= FTB_MAX_CLIENT_NAME || job.size >= FTB_MAX_CLIENT_JOBID)
        return FTB_ERR_INVALID_VALUE;
    SET_FIELD(made.client_id.client_name, name);
    if (client_named(&made.client_id))
        return FTB_ERR_DUP_CALL;
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return FTB_ERR_GENERAL;
    SET_FIELD(client->prototype.event_space, FIELD(info->event_space));
    SET_FIELD(client->prototype.client_jobid, job);
    SET_FIELD(client->prototype.client_name, name);
    text_sanitize(client->prototype.client_name);
    int room = info->client_polling_queue_len;
    client->poll_capacity = room > 0 ? (size_t)room : FTB_DEFAULT_POLLING_Q_LEN;
    client->style = style;
    client->handle = *handle = made;
    client->next = clients;
    clients = client;
    return FTB_SUCCESS;
}

int client_find(const FTB_client_handle_t *handle, struct client **client) {
    *client = handle->valid == 1 ? client_named(&handle->client_id) : NULL;
    return *client ? FTB_SUCCESS : clients ? FTB_ERR_INVALID_HANDLE : FTB_ERR_GENERAL;
}

void client_remove(struct client *client) {
    struct client **place = &clients;
    while (*place != client)
        place = &(*place)->next;
    *place = client->next;
    if (client->dropped)
        warn("the polling queue of '%s' dropped %zu events in all", client->prototype.client_name,
             client->dropped);
    client_unsubscribe_all(client);
    free(client);
}

struct subscription *client_subscribe(struct client *client, const struct subscription *wanted) {
    static uint64_t latest_id;
    struct subscription **place = &client->subscriptions;
    while (*place)
        place = &(*place)->next;
    if (!(*place = malloc(sizeof **place)))
        return NULL;
    **place = *wanted;
    (*place)->id = ++latest_id;
    (*place)->made = host_now();
    (*place)->issued_before = identity_issued();
    return *place;
}

struct subscription *client_subscription(const struct client *client, uint64_t id) {
    struct subscription *subscription = client->subscriptions;
    while (subscription && subscription->id != id)
        subscription = subscription->next;
    return subscription;
}

static bool is_unwanted(const struct entry *entry, const void *client) {
    return !client_match(client, (const struct delivery *)entry, false);
}

void client_unsubscribe(struct client *client, struct subscription *subscription) {
    struct subscription **place = &client->subscriptions;
    while (*place != subscription)
        place = &(*place)->next;
    *place = subscription->next;
    free(subscription);
    for (struct entry *entry; (entry = backlog_take(&client->poll_queue, is_unwanted, client));)
        free(entry);
}

void client_unsubscribe_all(struct client *client) {
    backlog_clear(&client->poll_queue);
    backlog_clear(&client->callback_queue);
    while (client->subscriptions)
        client_unsubscribe(client, client->subscriptions);
}

/* Says whether the event matches the filter, and came after the subscription was made. */
static bool accepts(const struct subscription *subscription, const struct delivery *delivery) {
    return subscription->begun && delivery->seq > subscription->after &&
           delivery->stored >= subscription->since &&
           !identity_is_among_first(&delivery->event.incoming_src, subscription->issued_before) &&
           filter_matches(&subscription->filter, &delivery->event);
}

struct subscription *client_match(const struct client *client, const struct delivery *delivery,
                                  bool with_callback) {
    struct subscription *each = client->subscriptions;
    while (each && ((each->callback != NULL) != with_callback || !accepts(each, delivery)))
        each = each->next;
    return each;
}

void client_deliver(struct client *client, struct delivery *delivery) {
    if (client_match(client, delivery, true))
        backlog_add(&client->callback_queue, &delivery->entry);
    else if (client_match(client, delivery, false))
        backlog_add(&client->poll_queue, &delivery->entry);
    else
        free(delivery);
    if (client->poll_queue.count > client->poll_capacity) {
        free(backlog_evict(&client->poll_queue));
        if (!client->dropped++)
            warn("the polling queue of '%s' is full; dropping the least severe events",
                 client->prototype.client_name);
    }
}

static bool matches(const struct entry *entry, const void *filter) {
    return filter_matches(filter, &((const struct delivery *)entry)->event);
}

bool client_poll(struct client *client, const FTB_event_t *filter, FTB_receive_event_t *event) {
    struct delivery *delivery = backlog_take(&client->poll_queue, matches, filter);
    if (!delivery)
        return false;
    *event = delivery->event;
    free(delivery);
    return true;
}
