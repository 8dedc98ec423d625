/* Hash tables of the program's handles. */
#include <stdlib.h>
#include <string.h>

#include "core.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct table *used;

void tables_after_fork(void) {
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    for (struct table *table = used; table; table = table->next_used) memset(table->buckets, 0, sizeof table->buckets);
}

static struct entry **bucket_of(struct table *table, word key) {
    return &table->buckets[key * 0x9E3779B97F4A7C15 >> 52];
}

bool table_put(struct table *table, word key, uint64_t size, void *data) {
    struct entry *entry = malloc(sizeof *entry), **bucket = bucket_of(table, key);
    if (!entry) return false;
    pthread_mutex_lock(&lock);
    if (!table->is_used) table->is_used = true, table->next_used = used, used = table;
    *entry = (struct entry){*bucket, key, size, data};
    *bucket = entry;
    pthread_mutex_unlock(&lock);
    return true;
}

static bool look_up(struct table *table, word key, struct entry *found, bool takes) {
    pthread_mutex_lock(&lock);
    struct entry **link = bucket_of(table, key);
    while (*link && (*link)->key != key) link = &(*link)->next;
    struct entry *entry = *link;
    if (entry && found) *found = *entry;
    bool is_there = entry;
    if (entry && takes) *link = entry->next, free(entry);
    pthread_mutex_unlock(&lock);
    return is_there;
}

bool table_get(struct table *table, word key, struct entry *found) { return look_up(table, key, found, false); }

bool table_take(struct table *table, word key, struct entry *found) { return look_up(table, key, found, true); }

uint64_t table_drop(struct table *table, void *data) {
    uint64_t sum = 0;
    pthread_mutex_lock(&lock);
    for (size_t n = 0; n < sizeof table->buckets / sizeof *table->buckets; n++)
        for (struct entry **link = &table->buckets[n], *entry; (entry = *link);)
            if (entry->data == data)
                sum += entry->size, *link = entry->next, free(entry);
            else
                link = &entry->next;
    pthread_mutex_unlock(&lock);
    return sum;
}
