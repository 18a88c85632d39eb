package org.apache.iceberg.rest;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.util.Map;
import org.apache.iceberg.catalog.Namespace;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.exceptions.AlreadyExistsException;
import org.apache.iceberg.exceptions.CommitFailedException;
import org.apache.iceberg.exceptions.NoSuchNamespaceException;
import org.apache.iceberg.exceptions.NoSuchTableException;
import org.apache.iceberg.inmemory.InMemoryCatalog;
import org.apache.iceberg.rest.requests.CreateNamespaceRequest;
import org.apache.iceberg.rest.requests.CreateTableRequest;
import org.apache.iceberg.rest.requests.UpdateTableRequest;
import org.apache.iceberg.rest.responses.ConfigResponse;
import org.apache.iceberg.rest.responses.ErrorResponse;

/**
 * Iceberg's own REST handlers and parsers on loopback: RestCatalog PORT WAREHOUSE. It is in their package because the
 * parsers are not public.
 */
public class RestCatalog {
  private static final InMemoryCatalog CATALOG = new InMemoryCatalog();

  public static void main(String[] arguments) throws IOException {
    CATALOG.initialize("java", Map.of("warehouse", arguments[1]));
    HttpServer server = HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(arguments[0])), 0);
    server.createContext("/v1/", RestCatalog::answer);
    server.start();
  }

  private static void answer(HttpExchange exchange) throws IOException {
    int status = 200;
    Object body;
    try {
      body = route(exchange);
    } catch (RuntimeException | IOException refusal) {
      status = statusOf(refusal);
      body = ErrorResponse.builder().responseCode(status).withType(refusal.getClass().getSimpleName())
          .withMessage(refusal.getMessage()).build();
    }
    byte[] json = RESTObjectMapper.mapper().writeValueAsBytes(body);
    exchange.getResponseHeaders().set("Content-Type", "application/json");
    exchange.sendResponseHeaders(status, json.length);
    exchange.getResponseBody().write(json);
    exchange.close();
  }

  private static int statusOf(Exception refusal) {
    if (refusal instanceof NoSuchTableException || refusal instanceof NoSuchNamespaceException) {
      return 404;
    }
    return refusal instanceof CommitFailedException || refusal instanceof AlreadyExistsException ? 409 : 400;
  }

  private static Object route(HttpExchange exchange) throws IOException {
    // The longest is namespaces/NAMESPACE/tables/TABLE.
    String[] path = exchange.getRequestURI().getPath().substring("/v1/".length()).split("/");
    if (path[0].equals("config")) {
      return ConfigResponse.builder().build();
    }
    String query = exchange.getRequestURI().getQuery();
    Namespace parent = query == null ? Namespace.empty() : Namespace.of(query.replace("parent=", ""));
    Namespace namespace = path.length > 1 ? Namespace.of(path[1]) : null;
    TableIdentifier table = path.length > 3 ? TableIdentifier.of(namespace, path[3]) : null;
    return switch (exchange.getRequestMethod() + " " + path.length) {
      case "GET 1" -> CatalogHandlers.listNamespaces(CATALOG, parent);
      case "POST 1" -> CatalogHandlers.createNamespace(CATALOG, read(exchange, CreateNamespaceRequest.class));
      case "GET 2" -> CatalogHandlers.loadNamespace(CATALOG, namespace);
      case "GET 3" -> CatalogHandlers.listTables(CATALOG, namespace);
      case "POST 3" -> CatalogHandlers.createTable(CATALOG, namespace, read(exchange, CreateTableRequest.class));
      case "GET 4" -> CatalogHandlers.loadTable(CATALOG, table);
      case "POST 4" -> CatalogHandlers.updateTable(CATALOG, table, read(exchange, UpdateTableRequest.class));
      default -> throw new UnsupportedOperationException(exchange.getRequestMethod() + " " + exchange.getRequestURI());
    };
  }

  private static <T> T read(HttpExchange exchange, Class<T> kind) throws IOException {
    return RESTObjectMapper.mapper().readValue(exchange.getRequestBody(), kind);
  }
}
