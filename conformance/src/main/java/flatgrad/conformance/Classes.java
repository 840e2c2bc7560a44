package flatgrad.conformance;

import java.util.List;

/** Finds classes by their short names, as a Java file with many imports would. */
final class Classes {
    private static final List<String> IMPORTS = List.of(
            "",
            "flatgrad.conformance.",
            "org.deeplearning4j.nn.conf.",
            "org.deeplearning4j.nn.conf.constraint.",
            "org.deeplearning4j.nn.conf.distribution.",
            "org.deeplearning4j.nn.conf.dropout.",
            "org.deeplearning4j.nn.conf.graph.",
            "org.deeplearning4j.nn.conf.graph.rnn.",
            "org.deeplearning4j.nn.conf.inputs.",
            "org.deeplearning4j.nn.conf.layers.",
            "org.deeplearning4j.nn.conf.layers.convolutional.",
            "org.deeplearning4j.nn.conf.layers.misc.",
            "org.deeplearning4j.nn.conf.layers.recurrent.",
            "org.deeplearning4j.nn.conf.layers.util.",
            "org.deeplearning4j.nn.conf.layers.variational.",
            "org.deeplearning4j.nn.conf.preprocessor.",
            "org.deeplearning4j.nn.conf.weightnoise.",
            "org.deeplearning4j.nn.transferlearning.",
            "org.deeplearning4j.nn.weights.",
            "org.deeplearning4j.preprocessors.",
            "org.deeplearning4j.util.",
            "org.nd4j.linalg.activations.impl.",
            "org.nd4j.linalg.dataset.",
            "org.nd4j.linalg.dataset.api.preprocessor.",
            "org.nd4j.linalg.dataset.api.preprocessor.serializer.",
            "org.nd4j.linalg.factory.",
            "org.nd4j.linalg.learning.config.",
            "org.nd4j.linalg.learning.regularization.",
            "org.nd4j.linalg.lossfunctions.impl.",
            "org.nd4j.linalg.schedule.",
            "java.io.");

    static Class<?> find(String name) throws ClassNotFoundException {
        ClassLoader loader = Classes.class.getClassLoader();
        for (String prefix : IMPORTS) {
            if (loader.getResource((prefix + name).replace('.', '/') + ".class") != null) {
                return loader.loadClass(prefix + name);
            }
        }
        throw new ClassNotFoundException(name + " is in none of the packages that Classes.java lists");
    }
}
